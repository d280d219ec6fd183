"""One small probe for each source. Probes record facts and judge nothing."""
