"""The CLIP loss, a panel of similarities at a time."""
