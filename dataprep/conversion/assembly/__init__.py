"""Makes the new dataset of a job's shards and of those that stay, and accounts for the job."""
