# Finance's own file, served by finance's own worker. Its rules count, whatever a caller's file says.

task_queue: finance

agents:
  payments:
    description: Reimburses an employee.
    instructions: You are the payments agent. Reimburse exactly what your inputs say.
    inputs:
      employee: {type: string}
      receipt: {type: integer}
      euros: {type: integer, minimum: 1}
      purpose: {type: string}
    permissions: [claims.pay]
    grants: {claims.pay: [expenses/desk]} # Any other caller needs approval, whatever the amount.
    tools: [finance_tools:reimburse]

approvals:
  claims.pay: {by: [controller], also_when: arguments.euros > 100}

approvers:
  controller: {key: keys/controller.pub}
