"""One loaded model and its cache, which the drop-in and the server both drive."""
