<?xml version="1.0" encoding="UTF-8"?>
<!-- A Spring Boot application on Apache's starter. -->
<project xmlns="http://maven.apache.org/POM/4.0.0">
  <modelVersion>4.0.0</modelVersion>
  <parent>
    <groupId>corestage.interop</groupId>
    <artifactId>parent</artifactId>
    <version>0</version>
  </parent>
  <artifactId>spring</artifactId>

  <properties>
    <scenarios>${project.basedir}/src</scenarios>
  </properties>

  <dependencies>
    <dependency>
      <groupId>org.apache.rocketmq</groupId>
      <artifactId>rocketmq-spring-boot-starter</artifactId>
      <version>2.3.4</version>
    </dependency>
  </dependencies>
</project>
