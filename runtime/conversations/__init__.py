"""Conversations that are stored as they go, and so can be resumed, searched and rewound."""
