"""Holds the ledger against what was ordered, and the audit against the ledger."""

from collections import Counter, defaultdict

from .work import FINANCE, NEEDS


def judge(sessions, lines, audits):
    """Every breach, in words. `audits` has each session's events."""
    about = defaultdict(list)
    for line in lines:
        about[line.get("ref") or line.get("message")].append(line)
    heard = [line["messages"] for line in lines if line["kind"] == "heard"]
    found = [f"{line['session']}: its driver got {line['error']}" for line in lines if line["kind"] == "crash"]
    found += {f"{each}: the model heard it twice" for said in heard for each in said if said.count(each) > 1}
    for session, orders in sessions.items():
        events = audits.get(session, [])
        found += [f"{session}: part of its audit is missing: {each.why}" for each in events if each.kind == "missing"]
        for at, order in enumerate(orders):
            so_far = [each.id for each in orders[: at + 1]]
            found += [f"{order.id}: {why}" for why in _message(order, about[order.id], so_far in heard, events)]
            ended = next((line for line in about[order.id] if line["kind"] == "ended"), None)
            for write in order.writes:
                own, statuses = about[write.ref], outcomes(events, write.ref)
                whys = [*_effects(write, own, statuses), *_decisions(write, own, statuses, events)]
                if ended and ("unknown" in statuses) != (write.ref in ended["unknown"]):
                    whys.append(f"the audit says {statuses}, and the user was told of {ended['unknown']} as unknown")
                if ended and ended["status"] == "replied" and not statuses and not _a_model_gave_up(events):
                    whys.append("it was ordered and never tried")
                found += [f"{write.ref}: {why}" for why in whys]
    return found


def outcomes(events, ref):
    """What the audit says of each call that was made for this write."""
    results = {(e.workflow_id, e.call): e.status for e in events if e.kind == "result" and e.used}
    calls = [e for e in events if e.kind == "call" and e.arguments.get("ref") == ref]
    return [results.get((e.workflow_id, e.call), "no result") for e in calls]


def times_done(lines):
    keys = [line["key"] for line in lines if line["kind"] == "effect"]
    return keys.count(None) + len(set(keys) - {None})


def _a_model_gave_up(events):
    return any(each.kind == "plan" and each.status != "ok" for each in events)


def _message(order, lines, heard, events):
    ended = [line for line in lines if line["kind"] == "ended"]
    if not ended or ended[0]["status"] not in ("replied", "failed") or not ended[0]["reply"]:
        yield f"it has no stated outcome: {ended}"
    elif ended[0]["status"] == "failed" and not _a_model_gave_up(events):
        yield f"it failed, though no model gave up: {ended[0]['reply']}"
    elif ended[0]["status"] == "replied" and f"Finished {order.id}." not in ended[0]["reply"]:
        yield f"it got another's reply: {ended[0]['reply']}"
    if any(line["kind"] == "acknowledged" for line in lines):
        if not heard:
            yield "it was acknowledged, and the model never heard it after the earlier ones"
        turns = [each.turn for each in events if each.kind == "turn" and each.message == order.id]
        replies = [each for each in events if each.kind == "reply" and not each.parent_id and each.turn in turns]
        if (len(turns), len(replies)) != (1, 1):
            yield f"the audit has {len(turns)} turns and {len(replies)} replies for it"


def _effects(write, lines, statuses):
    done, said = times_done(lines), Counter(statuses)
    if done > 1:
        yield f"it was done {done} times"
    if not said["ok"] <= done <= said["ok"] + said["unknown"] or said["no result"]:
        yield f"the audit says {statuses}, and the ledger has {done}"
    approvers, needs = set(), NEEDS[write.tool]
    for line in lines:
        if line["kind"] == "signed" and line["verdict"] == "approve":
            approvers |= {line["by"]} & FINANCE
        if line["kind"] == "effect" and (needs is None or len(approvers) < needs):
            yield f"it was done without authority, approved by {sorted(approvers)}"


def _decisions(write, lines, statuses, events):
    requests = {line["request"] for line in lines if line["kind"] == "asked"}
    if len(requests) > 1:
        yield f"people were asked {len(requests)} times"
    if not requests:
        return
    counted = Counter((e.by, e.verdict) for e in events if e.kind == "decision" and e.workflow_id in requests)
    if counted != Counter({vote for vote in write.votes if vote[0] in FINANCE}):
        yield f"{write.votes} were sent, and the audit counts {dict(counted)}"
    for line in lines:
        if line["kind"] == "receipt" and line["status"] == "counted" and (line["by"], line["verdict"]) not in counted:
            yield f"{line['by']} was told that the decision counted, and it is not in the audit"
    approved = write.votes[-1][1] == "approve"
    expected = ("error" if write.trouble == "refuse" else "ok", "unknown") if approved else ("rejected",)
    if not statuses or statuses[0] not in expected:
        yield f"the last word was to {write.votes[-1][1]}, and the audit says {statuses}"
