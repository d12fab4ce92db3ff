"""Speed and memory, each measured beside a peer. See docs/performance.md."""
