"""POST /api/ask/NAME: what `racktel jobs` asks from another machine."""

from racktel.extensions.portal.visit import RouteReply, Visit
from racktel.jobs.portal.views import NotFound
from racktel.jobs.remote.known import QUESTIONS
from racktel.jobs.remote.question import CONTENT_TYPE, decode_question, encode


def answer(visit: Visit) -> RouteReply:
    if (kind := QUESTIONS.get(visit.route[-1])) is None:
        raise NotFound("There is no such question.")
    question = decode_question(kind, visit.body, visit.visitor.rights)
    return RouteReply(200, CONTENT_TYPE, encode(question.answer(visit.store)))
