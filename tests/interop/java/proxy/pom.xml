<?xml version="1.0" encoding="UTF-8"?>
<!-- Apache's gRPC proxy, which the stage `proxy` puts in front of the broker. -->
<project xmlns="http://maven.apache.org/POM/4.0.0">
  <modelVersion>4.0.0</modelVersion>
  <parent>
    <groupId>corestage.interop</groupId>
    <artifactId>parent</artifactId>
    <version>0</version>
  </parent>
  <artifactId>proxy</artifactId>
  <packaging>pom</packaging>

  <dependencies>
    <dependency>
      <groupId>org.apache.rocketmq</groupId>
      <artifactId>rocketmq-proxy</artifactId>
      <version>5.5.0</version>
    </dependency>
  </dependencies>
</project>
