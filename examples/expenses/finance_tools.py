"""Finance's tool. It writes to a SQLite file; yours would call the payroll system."""

import sqlite3
from contextlib import closing
from pathlib import Path

from retinue.core import Context, ToolError, tool

PAYMENTS = Path(__file__).with_name("payments.db")


@tool(permission="claims.pay")
def reimburse(ctx: Context, receipt: int, euros: int) -> str:
    """Reimburse the employee for a receipt."""
    employee = ctx.variables["employee"]
    with closing(sqlite3.connect(PAYMENTS, isolation_level=None)) as db:
        db.execute("CREATE TABLE IF NOT EXISTS paid (receipt INTEGER PRIMARY KEY, employee, euros, purpose)")
        try:
            db.execute("INSERT INTO paid VALUES (?, ?, ?, ?)", (receipt, employee, euros, ctx.variables["purpose"]))
        except sqlite3.IntegrityError:
            raise ToolError(f"Receipt {receipt} has already been paid.") from None
    return f"Paid {euros} euros to {employee} for receipt {receipt}."
