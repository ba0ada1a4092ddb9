"""Planning the windows of a mixture or of a huge corpus, where it matters which examples come from where."""
