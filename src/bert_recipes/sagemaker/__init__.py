"""SageMaker: what its containers must do, and the request for a spot job."""
