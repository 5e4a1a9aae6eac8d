"""Sharing examples out among members who come and go, and who differ in speed."""
