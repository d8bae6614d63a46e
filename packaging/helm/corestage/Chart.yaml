apiVersion: v2
name: corestage
description: Name servers and brokers of Corestage, a replacement for Apache RocketMQ
type: application
# Both are the version in Cargo.toml.
version: 0.2.0-dev
appVersion: 0.2.0-dev
kubeVersion: ">=1.27.0-0"
