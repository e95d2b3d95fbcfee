"""What is kept outside the workspace: content, manifests, the checkpoint log and locks."""
