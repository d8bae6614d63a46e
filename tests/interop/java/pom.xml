<?xml version="1.0" encoding="UTF-8"?>
<!-- Each module leaves its classes and a `classpath` file in target/interop/MODULE. -->
<project xmlns="http://maven.apache.org/POM/4.0.0">
  <modelVersion>4.0.0</modelVersion>
  <groupId>corestage.interop</groupId>
  <artifactId>parent</artifactId>
  <version>0</version>
  <packaging>pom</packaging>

  <modules>
    <module>apache</module>
    <module>apache5</module>
    <module>java4</module>
    <module>java5</module>
    <module>mqadmin4</module>
    <module>mqadmin5</module>
    <module>pop</module>
    <module>proxy</module>
    <module>sdk</module>
    <module>spring</module>
    <module>spring5</module>
  </modules>

  <properties>
    <maven.compiler.release>17</maven.compiler.release>
    <project.build.sourceEncoding>UTF-8</project.build.sourceEncoding>
    <scenarios>${project.basedir}/../scenarios</scenarios>
    <!-- A module that runs mqadmin names ../tool here. -->
    <helpers>${scenarios}</helpers>
    <products>${maven.multiModuleProjectDirectory}/../../../target/interop</products>
  </properties>

  <build>
    <directory>${products}/${project.artifactId}</directory>
    <pluginManagement>
      <plugins>
        <plugin>
          <artifactId>maven-resources-plugin</artifactId>
          <version>3.3.1</version>
        </plugin>
        <plugin>
          <artifactId>maven-compiler-plugin</artifactId>
          <version>3.13.0</version>
          <configuration>
            <compileSourceRoots>
              <root>${project.basedir}/../harness</root>
              <root>${scenarios}</root>
              <root>${helpers}</root>
            </compileSourceRoots>
            <proc>none</proc>
            <compilerArgs>
              <!-- The two exceptions are about the peers' jars, not about these sources. -->
              <arg>-Xlint:all,-classfile,-path</arg>
              <arg>-Werror</arg>
            </compilerArgs>
          </configuration>
        </plugin>
      </plugins>
    </pluginManagement>
    <plugins>
      <plugin>
        <artifactId>maven-dependency-plugin</artifactId>
        <version>3.6.1</version>
        <executions>
          <execution>
            <phase>generate-resources</phase>
            <goals>
              <goal>build-classpath</goal>
            </goals>
            <configuration>
              <outputFile>${project.build.directory}/classpath</outputFile>
            </configuration>
          </execution>
        </executions>
      </plugin>
    </plugins>
  </build>
</project>
