"""One file for each Hugging Face model family: its config translation and its tensor names."""
