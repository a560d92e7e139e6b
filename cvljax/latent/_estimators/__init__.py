"""The estimators of an expectation and its gradient."""
