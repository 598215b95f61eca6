"""`gradwire demo`: AlexNet, split between a sender and a receiver that lacks its code."""
