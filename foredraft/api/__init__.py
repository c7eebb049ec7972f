"""What users call, assembled from the engine, the drafters and the backends."""
