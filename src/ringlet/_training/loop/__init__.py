"""The elastic loop behind `Group.steps`: meeting, admitting newcomers, and agreeing on a state."""
