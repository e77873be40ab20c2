"""An application and its approvers. It notes in the ledger what it sends, and what was acknowledged."""

import asyncio
from collections import Counter
from functools import partial

from temporalio.service import RPCError

from retinue.client import NoWorker

from . import ledger


class Driver:
    def __init__(self, client, folder):
        self._client, self._folder = client, folder
        self._record = partial(ledger.record, folder / "ledger")
        self.errors = Counter()

    async def converse(self, session, orders):
        try:
            for order in orders:
                await self._turn(session, order)
        except Exception as error:
            self._record("crash", session=session, error=repr(error))

    async def insist(self, action, *args, **options):
        """Tries again while the server or the workers are away. Any other error is a finding."""
        while True:
            try:
                return await action(*args, **options)
            except (RPCError, NoWorker) as error:
                why = f"{error.status.name} {error.message[:60]}" if isinstance(error, RPCError) else "NoWorker"
                self.errors[f"{action.__name__}: {why}"] += 1
                await asyncio.sleep(0.5)

    async def _turn(self, session, order):
        client, turn = self._client, None
        send = partial(self.insist, text=f"order {order.id}", session=session, message_id=order.id, user="ann")
        if order.sending != "run":
            await send(client.start)
        if order.sending != "start":
            turn = await send(client.run)
        self._record("acknowledged", message=order.id)
        turn = turn or await self.insist(client.wait, session, order.id)
        while turn.status == "waiting":
            for request in turn.requests:
                await self._decide(request, next(each for each in order.writes if each.ref == request.arguments["ref"]))
            turn = await self.insist(client.wait, session, order.id)
        unknown = [each.arguments["ref"] for each in turn.unknown]
        self._record("ended", message=order.id, status=turn.status, reply=turn.reply, unknown=unknown)

    async def _decide(self, request, write):
        self._record("asked", ref=write.ref, request=request.id)
        for approver, verdict in write.votes:
            facts = {"ref": write.ref, "request": request.id, "by": approver, "verdict": verdict}
            self._record("signed", **facts)
            receipt = await self.insist(getattr(self._client, verdict), request, self._folder / approver)
            self._record("receipt", status=receipt.status, **facts)
