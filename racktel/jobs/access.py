"""Who a visitor is, and whose jobs they may see. Whatever shows jobs or their logs asks here."""

import ipaddress
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol, runtime_checkable

from racktel.errors import BadData
from racktel.jobs.model import Job, Rights


def uid_name(uid: object) -> str:
    """Stands for a user whose name is not known."""
    return f"uid:{uid}"


class Visitor(NamedTuple):
    name: str  # empty where no login is set, or for a uid that has no name here
    sees_all: bool = False
    accounts: tuple[str, ...] = ()  # those that they lead
    uid: int | None = None  # where MUNGE told it

    @property
    def rights(self) -> Rights | None:
        """For `JobFilter.rights`. A job with no known owner or account is for administrators."""
        return None if self.sees_all else Rights(self.name, self.uid, self.accounts)

    def may_see(self, job: Job) -> bool:
        return self.rights is None or self.rights.covers(job)


@dataclass(frozen=True)
class AccessRule:
    checks_logins: bool = False
    takes_header: bool = False
    trusted_proxies: Sequence[str] = ()
    proxy_logins: Sequence[str] = ()
    administrators: Sequence[str] = ()
    takes_munge: bool = False
    unix_administrators: Sequence[str] = ()  # only as Unix users, and if it takes MUNGE
    leaders: Mapping[str, Sequence[str]] = field(default_factory=dict)  # by account
    coordinators: Mapping[str, Sequence[str]] = field(default_factory=dict)  # accounts, by user

    def unix_visitor(self, uid: int, name: str) -> Visitor:
        """`name` is empty if it is not known. In the lists, `uid:NUMBER` stands for one."""
        names = {name, uid_name(uid)} - {""}
        sees_all = not names.isdisjoint((*self.administrators, *self.unix_administrators))
        return Visitor(name, sees_all, self._led_by(names), uid)

    def visitor(self, address: str, login: str, claimed: Sequence[str]) -> Visitor:
        """`login` is what their credentials proved, and `claimed` the header's values.

        Raises BadData if that names no one.
        """
        if not (self.checks_logins or self.takes_header or self.takes_munge):
            return Visitor("", sees_all=True)
        # With no `auth`, a login is a certificate: the proxy's, unless the proxy's are listed.
        can_be_own = self.checks_logins or bool(self.proxy_logins)
        if not self.takes_header or (login and can_be_own and login not in self.proxy_logins):
            self._check_is_own(address, login, claimed)
            claimed = [login]
        elif not self._is_proxy(address):
            raise BadData("come through the site's proxy")
        name = claimed[0].strip() if len(claimed) == 1 else ""
        if not name or not name.isprintable() or name.startswith(uid_name("")):
            raise BadData("the login names no user")
        return Visitor(name, name in self.administrators, self._led_by({name}))

    def _led_by(self, names: set[str]) -> tuple[str, ...]:
        led = {account for account, users in self.leaders.items() if not names.isdisjoint(users)}
        led |= {account.lower() for account in led}  # as Slurm's accounting keeps them
        return tuple(sorted(led.union(*(self.coordinators.get(name, ()) for name in names))))

    def _check_is_own(self, address: str, login: str, claimed: Sequence[str]) -> None:
        """A proxy that signs in as an administrator would lend those rights to every visitor."""
        for_another = self.takes_header and any(name.strip() != login for name in claimed)
        may_be_proxy = for_another and not self.proxy_logins and self._is_proxy(address)
        if may_be_proxy and login in self.administrators:
            raise BadData(
                "an administrator's login came with another user's name; "
                "if it is the proxy's, list it in the portal's `proxy_logins`"
            )

    def _is_proxy(self, address: str) -> bool:
        try:
            peer = ipaddress.ip_address(address)
        except ValueError:
            return False
        peer = getattr(peer, "ipv4_mapped", None) or peer
        return any(peer in ipaddress.ip_network(one, strict=False) for one in self.trusted_proxies)


@runtime_checkable
class RuleKeeper(Protocol):
    """The component that has a tier's rule, which changes with Slurm's coordinators."""

    @property
    def access_rule(self) -> AccessRule: ...
