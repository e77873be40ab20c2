# With no `model:` here and no RETINUE_MODEL, the local planner serves, so no API key is needed.

agents:
  helpdesk:                               # Users talk to the first agent.
    description: First-line IT support for employees.
    instructions: You are the IT helpdesk. Be brief.
    permissions: [tickets.write]
    tools: [tools:open_ticket]            # module:function, beside this file
    topics:
      remember_device:                    # A topic shares the agent's conversation and variables.
        description: Note which device the user has.
        examples: [My device is a MacBook, I use a Surface laptop]
        run: tools:remember_device
    connected:                            # A connected agent gets only what its link hands over.
      sales:
        when: The user asks what a product costs.
        history: none
        inputs: {customer: "{{ user.name }}"}
      records:
        when: The user wants a customer record deleted.

  sales:
    description: Quotes prices for hardware.
    instructions: You are the sales agent. Quote from the price list only.
    examples: ["What is the price of a monitor?", "What does a keyboard cost?"]
    inputs:
      customer: {type: string, description: Who the quote is for}
    permissions: [prices.read]
    grants: {prices.read: [helpdesk]}     # The helpdesk may cause this without holding it.
    tools: [tools:get_price]

  records:
    description: Keeps customer records.
    instructions: You are the records agent.
    examples: [Delete record 17, Erase this customer's data]
    permissions: [records.delete]         # No grant, so a deletion through the helpdesk needs approval.
    tools: [tools:delete_record]

approvals:
  records.delete: {by: [data-stewards], quorum: 1, expires: 24h}

approvers:
  steward:
    key: keys/steward.pub
    roles: [data-stewards]
