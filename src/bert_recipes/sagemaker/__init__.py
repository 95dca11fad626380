"""SageMaker: the contract of its training containers, and the request for a spot job."""
