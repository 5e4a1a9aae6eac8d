"""Averaging on slow links: DiLoCo, its streamed rounds, and the choice of `compression="auto"`."""
