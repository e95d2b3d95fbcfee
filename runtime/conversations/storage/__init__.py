"""What is stored of a conversation: its transcripts, calls and turns."""
