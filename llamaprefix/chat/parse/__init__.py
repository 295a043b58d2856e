"""From a reply's text to events, by a syntax that is learnt from the template."""
