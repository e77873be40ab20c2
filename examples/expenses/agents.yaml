# The expenses desk. It knows the policy and can read receipts, and only finance can pay.

task_queue: expenses

agents:
  desk:
    description: Answers questions on expenses, and files claims.
    instructions: You are the expenses desk. Answer from the policy, and say where in it you found the answer.
    permissions: [receipts.read]
    knowledge:
      policy:
        folder: policy
        description: The rules on travel, hotels, meals and what can be claimed.
        examples: ["How much may I spend on a hotel?", "Can I fly business class?", "What is the deadline for claims?"]
    mcp:
      receipts:
        find_receipt:                     # The server's other tool is not listed, so no planner can call it.
          permission: receipts.read
          read_only: true
          examples: [Show receipt 12, "What is on receipt 7?", Look up receipt 3]
    topics:
      claim:
        description: Claim the money on a receipt back.
        examples: [Claim receipt 12, Reimburse me for receipt 7, File a claim]
        inputs:
          receipt: {type: integer, description: The receipt's number}
        reply: direct
        steps:
          - call: receipts/find_receipt
            with: {receipt: "{{ receipt }}"}
            into: found
          - if: found.owner != user.name
            then:
              - say: "Receipt {{ receipt }} is not yours, so you cannot claim it."
            else:
              - ask: "That is {{ found.euros }} euros for {{ found.item }}. What was it for?"
                into: purpose
              - call: payments
                with:
                  task: Reimburse the employee
                  receipt: "{{ receipt }}"
                  euros: "{{ found.euros }}"
                  purpose: "{{ purpose }}"
    connected:
      payments:
        hidden: true                      # Only the topic calls it, so the amount is always the receipt's.
        history: none
        task: model                       # The task is the step's, and not the user's message.
        inputs: {employee: "{{ user.name }}"}

mcp_servers:
  receipts:
    command: [python, receipts_server.py]

services:
  payments:                               # All that the desk knows of finance.yaml.
    task_queue: finance
    description: Reimburses an employee.
    inputs:
      employee: {type: string}
      receipt: {type: integer}
      euros: {type: integer}
      purpose: {type: string}
