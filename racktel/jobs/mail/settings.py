"""The settings of the `job_mail` extension, which `racktel jobs digest` reads too."""

from racktel.config.settings import Duration, Secret, Settings, setting
from racktel.errors import BadData
from racktel.net.address import parse_url
from racktel.net.http_client import header_values
from racktel.net.smtp import SmtpSettings, checked_address, sender_address
from racktel.net.tls import ClientTls

_DAY = 86400
MAX_QUIET_SECONDS = 365 * _DAY


class DigestSettings(Settings):
    enabled: bool = setting("Write to the users who are over the thresholds.", default=False)
    period: Duration = setting("How far back waste is added up.", default=Duration(7 * _DAY))
    quiet_period: Duration = setting(
        "The least time between two digests to one user.", default=Duration(7 * _DAY)
    )
    wasted_core_hours: float = setting("The threshold for cores.", default=1000.0)
    wasted_gpu_hours: float = setting("The threshold for GPUs.", default=50.0)
    wasted_percent: float = setting(
        "The waste must also be this much of the hours whose use is known.", default=50.0
    )
    jobs: int = setting("How many of a user's worst jobs are described.", default=3)
    interval: Duration = setting("How often to look.", default=Duration(3600))

    def check(self) -> None:
        _check_times(self.interval, self.period, self.quiet_period)
        if min(self.wasted_core_hours, self.wasted_gpu_hours) <= 0:
            raise ValueError("`wasted_core_hours` and `wasted_gpu_hours` must be above 0")
        if not (0 <= self.wasted_percent <= 100 and 1 <= self.jobs <= 50):
            raise ValueError("`wasted_percent` is from 0 to 100, and `jobs` from 1 to 50")


class AlertSettings(Settings):
    owner: bool = setting("Write to the job's owner.", default=False)
    webhook: Secret = setting("A URL that gets a POST of JSON for each job.", default=Secret())
    headers: dict[str, Secret] = setting("Sent to the webhook.", default={})
    tls: ClientTls = setting("For the webhook.", default=ClientTls())
    quiet_period: Duration = setting(
        "The least time between two such mails to one user; the next names all their new jobs.",
        default=Duration(3600),
    )
    interval: Duration = setting("How often to look.", default=Duration(60))

    def check(self) -> None:
        _check_times(self.interval, self.quiet_period)
        header_values(self.headers)
        if self.webhook:
            try:
                parse_url(self.webhook.reveal())
            except ValueError:  # its text would show the path, which is often the secret
                raise ValueError("`webhook` is not a URL such as https://host/path") from None


def _check_times(*times: float) -> None:
    if not all(0 < seconds <= MAX_QUIET_SECONDS for seconds in times):
        raise ValueError("intervals and periods are above 0 and at most 365d")


class JobMailSettings(Settings):
    url: Secret = setting("The job store, as for the `job_store` exporter.", default=Secret())
    sender: str = setting("Such as `HPC help <help@example.org>`; replies go there.", default="")
    domain: str = setting("Users are USER@DOMAIN. By default it is the sender's.", default="")
    addresses: dict[str, str] = setting("For users who are not, by user name.", default={})
    opted_out: list[str] = setting(
        "Users who get no mail, besides those who ran `racktel jobs opt-out`.", default=[]
    )
    signature: str = setting("Text that ends each mail, such as where to get help.", default="")
    smtp: SmtpSettings = setting("The mail server.", default=SmtpSettings())
    digest: DigestSettings = setting("Mail about waste.", default=DigestSettings())
    alerts: AlertSettings = setting(
        "Who hears, once, of a running job with a critical finding.", default=AlertSettings()
    )

    def check(self) -> None:
        if (self.digest.enabled or self.alerts.owner) and not self.sender:
            raise ValueError("mail needs a `sender` (in the cluster tier, RACKTEL_MAIL_FROM)")
        try:
            for address in *self.addresses.values(), self.address_of("user"):
                checked_address(address)
            if self.sender:
                sender_address(self.sender)
        except BadData as error:
            raise ValueError(str(error)) from None

    def address_of(self, user: str) -> str:
        """Raises BadData. A job's user is its node's word, so it cannot choose another domain."""
        if user in self.addresses:
            return self.addresses[user]
        domain = self.domain or (self.sender and sender_address(self.sender).partition("@")[2])
        name, _, own_domain = user.partition("@")
        if "@" in user and own_domain.lower() != domain.lower():
            raise BadData(f"the user {ascii(user[:80])} needs an entry in `addresses`")
        return checked_address(f"{name}@{domain}" if domain else name)
