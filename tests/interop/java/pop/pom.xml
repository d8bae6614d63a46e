<?xml version="1.0" encoding="UTF-8"?>
<!-- What only the 5.x remoting client can do: POP and recall. -->
<project xmlns="http://maven.apache.org/POM/4.0.0">
  <modelVersion>4.0.0</modelVersion>
  <parent>
    <groupId>corestage.interop</groupId>
    <artifactId>parent</artifactId>
    <version>0</version>
  </parent>
  <artifactId>pop</artifactId>

  <properties>
    <scenarios>${project.basedir}/src</scenarios>
  </properties>

  <dependencies>
    <dependency>
      <groupId>org.apache.rocketmq</groupId>
      <artifactId>rocketmq-client</artifactId>
      <version>5.3.3</version>
    </dependency>
  </dependencies>
</project>
