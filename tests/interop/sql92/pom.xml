<?xml version="1.0" encoding="UTF-8"?>
<!-- Builds nothing: `run` uses it to fetch Apache's evaluator. -->
<project xmlns="http://maven.apache.org/POM/4.0.0">
  <modelVersion>4.0.0</modelVersion>
  <groupId>corestage</groupId>
  <artifactId>sql92-oracle</artifactId>
  <version>0</version>
  <packaging>pom</packaging>
  <dependencies>
    <dependency>
      <groupId>org.apache.rocketmq</groupId>
      <artifactId>rocketmq-filter</artifactId>
      <version>4.9.4</version>
    </dependency>
  </dependencies>
</project>
