"""The `advice` section of the site's rules."""

from racktel.config.settings import ByteSize, Duration, Settings, setting


class QueueLimits(Settings):
    time: Duration | None = setting("The longest time limit that it takes.", default=None)
    memory: ByteSize | None = setting("The most memory on a node.", default=None)


class AdviceSettings(Settings):
    enabled: bool = setting("False leaves the advice out of reports.", default=True)
    history: Duration = setting(
        "Runs that began within this long of a job are compared with it.",
        default=Duration(60 * 86400),
    )
    shortest: Duration = setting("A shorter run justifies no cut.", default=Duration(120))
    memory_margin: float = setting("The least factor on the largest need.", default=1.25)
    time_margin: float = setting("The least factor on the longest run.", default=2.0)
    queues: dict[str, QueueLimits] = setting("Advice stays within these, by queue.", default={})
    least_users: int = setting(
        "An application's usual figures need this many users besides the job's owner.", default=5
    )

    def check(self) -> None:
        if not all(1 <= margin <= 100 for margin in (self.memory_margin, self.time_margin)):
            raise ValueError("a margin is a factor from 1 to 100, such as 1.25")
        if self.least_users < 3:
            raise ValueError("`least_users` is 3 or more, or the figures would give a user away")
