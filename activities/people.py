"""`retinue.judge` and `retinue.announce`: the activities of a request."""

import asyncio
import hashlib
import hmac
import os
from datetime import UTC, datetime

from pydantic import ValidationError
from temporalio import activity
from temporalio.exceptions import ApplicationError

from ..core import protocol
from ..core.authority import standing
from ..core.catalog import Catalog
from ..core.decisions import Tally, judge_answer
from ..core.inbox import shown
from ..core.protocol import Judged, JudgeJob, Signal
from ..core.requests import Answer, Decision, Judgement, Opened
from ..core.wire import Wire
from .resources import Resources


async def judge(resources: Resources, job: JudgeJob) -> Judged:
    catalog = await resources.catalog()
    tally = Tally(catalog, activity.info().namespace, job.opened, datetime.now(UTC), job.counted)
    judgements: list[Judgement] = []
    for signal in job.signals:
        if any(each.ends for each in judgements):
            judgements.append(Judgement(note="The request was already settled."))
        else:
            judgements.append(_judge(catalog, job.opened, tally, signal))
    return Judged(judgements=judgements)


def _judge(catalog: Catalog, opened: Opened, tally: Tally, signal: Signal) -> Judgement:
    try:
        if signal.name == protocol.ANSWER:
            return judge_answer(opened, Answer.model_validate_json(signal.data))
        if signal.name != protocol.DECISION:
            return Judgement(note=f"A request takes no signal {signal.name!r}.")
        decision = Decision.model_validate_json(signal.data)
    except ValidationError:
        return Judgement(note="The signal is unsigned or malformed.")
    if decision.verdict == "approve" and (why := _denial(catalog, opened)):
        return Judgement(note=f"The call can no longer be approved: {why}.", decision=decision)
    return tally.add(decision)


def _denial(catalog: Catalog, opened: Opened) -> str | None:
    """The gate would deny such a call anyway. This tells the approver so."""
    subject = opened.request.subject
    choice = catalog.choices.get(subject.agent, {}).get(subject.tool)
    if choice is None:
        return f"{subject.agent} no longer lists {subject.tool}"
    ruling = standing(catalog, subject.chain, subject.user, choice)
    return ruling.why if ruling.verdict == "denied" else None


async def announce(resources: Resources, opened: Opened) -> Wire:
    """Posts the request as the inbox shows it. The URL may be a secret, so no error repeats it."""
    import httpx

    webhook = (await resources.catalog()).definitions.webhook
    if webhook is None:
        return Wire()
    for name in filter(None, [webhook.url_env, webhook.secret_env]):
        if not os.environ.get(name):
            raise ApplicationError(f"Set {name} for the webhook.", non_retryable=True)
    body = shown(opened).model_dump_json().encode()
    headers = {"Content-Type": "application/json"}
    if webhook.secret_env:
        mac = hmac.new(os.environ[webhook.secret_env].encode(), body, hashlib.sha256)
        headers["Retinue-Signature"] = f"sha256={mac.hexdigest()}"
    # The transport is used directly because httpx's client logs every URL.
    try:
        async with httpx.AsyncHTTPTransport() as transport, asyncio.timeout(20):
            request = httpx.Request("POST", os.environ[webhook.url_env], content=body, headers=headers)
            response = await transport.handle_async_request(request)
    except (httpx.HTTPError, httpx.InvalidURL, TimeoutError) as error:
        raise ApplicationError(f"The webhook failed: {type(error).__name__}") from None
    if not response.is_success:
        raise ApplicationError(f"The webhook answered {response.status_code}.")
    return Wire()
