"""Work on the model of a line, apart from the stream."""
