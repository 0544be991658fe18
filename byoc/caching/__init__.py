"""The cache of whole builds. Finding one imports neither TVM's compiler nor the registry."""
