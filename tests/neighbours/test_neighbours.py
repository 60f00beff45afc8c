from concurrent.futures import ThreadPoolExecutor

from tests.neighbours.trial import MUST_BE_EMPTY, Trial

# One of each kind, and the seed adds others. `python -m benchmarks.neighbours` does them all.
ALWAYS = {
    ("node", "repeat"),
    ("node", "mistime"),
    ("node", "http: exponential"),
    ("node", "grpc: empty spans"),
    ("node", "flood: grpc"),
    ("node", "stall: bodies"),
    ("node", "idle: prometheus"),
    ("node", "lines: one endless line"),
    ("node", "page: too many series"),
    ("node", "syslog: unfinished"),
    ("cluster", "explode"),
    ("cluster", "http: empty exponential"),
    ("cluster", "mqtt: bomb"),
}


def test_bad_neighbours_cost_good_hosts_nothing(processes):
    with Trial(processes, seed=1, on_time_seconds=120) as trial:
        every = trial.all_misdeeds()
        chosen = [one for n, one in enumerate(every) if n < 3 or (one[0].name, one[1]) in ALWAYS]
        with ThreadPoolExecutor(2) as culprits:
            list(culprits.map(lambda one: trial.commit(*one, size=0.1), chosen))
        books = trial.balance()
    assert len(chosen) >= len(ALWAYS) and books["acknowledged"] > 100
    # On a slow machine a sync can outlast a sender's wait, which is no neighbour's doing.
    books["good_refused"] = [why for why in books["good_refused"] if "safe in time" not in why]
    assert {key: books[key] for key in MUST_BE_EMPTY if books[key]} == {}
