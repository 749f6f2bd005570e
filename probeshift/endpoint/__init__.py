"""The client of OpenAI-compatible servers, shared by rewrites, pools and `serve`."""
