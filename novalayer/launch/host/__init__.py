"""The process that holds Flower, Ray and the ServerApp, and the launcher's handle on it."""
