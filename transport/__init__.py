"""How images reach workers and decisions leave them: Kafka, or a queue in memory."""
