"""What a bubblewrap sandbox sees of the machine beyond /usr: /etc, /opt, parts of /var and /sys."""
