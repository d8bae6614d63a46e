<?xml version="1.0" encoding="UTF-8"?>
<!-- The mqadmin scenarios on the 4.x tool. -->
<project xmlns="http://maven.apache.org/POM/4.0.0">
  <modelVersion>4.0.0</modelVersion>
  <parent>
    <groupId>corestage.interop</groupId>
    <artifactId>parent</artifactId>
    <version>0</version>
  </parent>
  <artifactId>mqadmin4</artifactId>

  <properties>
    <scenarios>${project.basedir}/../mqadmin</scenarios>
    <helpers>${project.basedir}/../tool</helpers>
  </properties>

  <dependencies>
    <dependency>
      <groupId>org.apache.rocketmq</groupId>
      <artifactId>rocketmq-tools</artifactId>
      <version>4.9.8</version>
    </dependency>
  </dependencies>
</project>
