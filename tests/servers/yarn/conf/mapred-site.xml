<?xml version="1.0" encoding="UTF-8"?>
<configuration>
  <property><name>mapreduce.framework.name</name><value>yarn</value></property>
  <property><name>mapreduce.application.classpath</name><value>@ROOT@/conf,@ROOT@/lib/hadoop/*</value></property>
  <property><name>yarn.app.mapreduce.am.staging-dir</name><value>/user</value></property>
  <property>
    <name>yarn.app.mapreduce.am.command-opts</name>
    <value>-Xmx256m -XX:TieredStopAtLevel=1 -XX:+UseSerialGC -XX:-UsePerfData</value>
  </property>
  <property>
    <name>mapreduce.map.java.opts</name>
    <value>-Xmx256m -XX:TieredStopAtLevel=1 -XX:-UsePerfData</value>
  </property>
  <property><name>mapreduce.jobhistory.intermediate-done-dir</name><value>/user/alice/history</value></property>
  <property><name>mapreduce.job.maps</name><value>1</value></property>
  <property><name>mapreduce.map.maxattempts</name><value>1</value></property>
  <property><name>mapreduce.map.speculative</name><value>false</value></property>
  <property><name>mapreduce.client.submit.file.replication</name><value>1</value></property>
  <property><name>mapreduce.client.progressmonitor.pollinterval</name><value>200</value></property>
  <property><name>mapreduce.client.completion.pollinterval</name><value>200</value></property>
  <property><name>yarn.app.mapreduce.am.scheduler.heartbeat.interval-ms</name><value>100</value></property>
</configuration>
