# A worker then takes the activities of its own workflow task at once, with no poll between.
system.enableActivityEagerExecution:
  - value: true
