"""Whether results are right: the accuracy bound, precision classes and systematic error."""
