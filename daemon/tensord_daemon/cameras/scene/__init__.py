"""What happens in front of a camera: motion, tracks, and the events that follow from them.

Nothing here knows a clock, a thread or a socket. Pictures and detections come in with their times.
"""
