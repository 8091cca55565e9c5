"""A training job, and the folder that it keeps."""
