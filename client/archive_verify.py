"""Checks a whole archive against a trusted key. It needs no server."""

from ..activities.archive import Records, index_path, record_path
from ..core import seals
from ..core.seals import Damaged, Head, Sealed
from ..core.wire import Wire


class Verified(Wire):
    records: int
    runs: int
    head: Head | None
    """Set only if there are no problems."""
    problems: list[str]


async def verify(records: Records, head: str | None = None) -> Verified:
    """`head` is a digest that an earlier check printed. The chain must still hold it."""
    with records.explained():
        # In the reverse of the order in which an export writes them, so that one may run meanwhile.
        last = await records.last()
        stored = {path async for path in records.paths("chain")}
        index = {path async for path in records.paths("index")}
        numbers = {int(name) for path in stored if (name := path.removeprefix("chain/")).isdecimal()}
        numbers = sorted(number for number in numbers if record_path(number) in stored)
        problems = [f"{path} is not a record." for path in sorted(stored - set(map(record_path, numbers)))]
        runs, held, expected = 0, head is None, 1
        before: Sealed | None = None
        for number in numbers:
            problems += _missing(expected, number - 1)
            expected = number + 1
            record = await records.get(record_path(number))
            try:
                previous, before = before, seals.read(record, number, records.public)
                runs += len(before.seal.runs)
                held = held or before.digest == head
                before.check_all(record)
                _check_place(before, previous, index)
            except Damaged as damaged:
                problems.append(str(damaged))
    problems += _missing(expected, last)
    if not numbers and not problems:
        problems.append(f"There is no record in {records.location}.")
    elif not held:
        problems.append(f"No record has the digest {head}. The end of the archive was removed or replaced.")
    end = Head(number=before.seal.number, digest=before.digest, key=records.public) if before and not problems else None
    return Verified(records=len(numbers), runs=runs, head=end, problems=problems)


def _check_place(sealed: Sealed, previous: Sealed | None, index: set[str]) -> None:
    """`previous` is the last sound seal. If it is not the neighbour, that has been reported."""
    seal = sealed.seal
    if previous and previous.seal.number == seal.number - 1 and seal.previous != previous.digest:
        raise Damaged(seal.number, "does not follow the one before")
    for run in seal.runs:
        if (path := index_path(run.workflow_id, seal.number)) not in index:
            raise Damaged(seal.number, f"holds {run.workflow_id}, which an audit cannot find without the file {path}")


def _missing(first: int, last: int) -> list[str]:
    if first >= last:
        return [str(Damaged(first, "is missing"))] if first == last else []
    return [f"Records {first} to {last} of the archive are missing."]
