<?xml version="1.0" encoding="UTF-8"?>
<configuration>
  <!-- The tests put their directory in place of the word between at signs. -->
  <property>
    <name>yarn.nodemanager.container-state-transition-listener.classes</name>
    <value>sidefs.yarn.Listener</value>
  </property>
  <property><name>sidefs.yarn.program</name><value>@ROOT@/bin/sidefs</value></property>
  <property><name>sidefs.yarn.mount</name><value>@ROOT@/mnt</value></property>
  <property><name>sidefs.yarn.excluded-sources</name><value>hdfs://mini/excluded/</value></property>
  <property><name>sidefs.yarn.zones-are-excluded</name><value>false</value></property>
  <property><name>sidefs.yarn.check-interval</name><value>1s</value></property>
  <!-- A file system that the listener leaves to YARN. -->
  <property><name>fs.viewfs.mounttable.view.link./same</name><value>hdfs://mini/same</value></property>
  <property><name>yarn.resourcemanager.hostname</name><value>localhost</value></property>
  <property><name>yarn.resourcemanager.connect.retry-interval.ms</name><value>500</value></property>
  <property><name>yarn.resourcemanager.nodemanagers.heartbeat-interval-ms</name><value>100</value></property>
  <property><name>yarn.resourcemanager.am.max-attempts</name><value>1</value></property>
  <property><name>yarn.scheduler.minimum-allocation-mb</name><value>256</value></property>
  <property><name>yarn.nodemanager.hostname</name><value>localhost</value></property>
  <property><name>yarn.nodemanager.address</name><value>localhost:8041</value></property>
  <property><name>yarn.nodemanager.local-dirs</name><value>${env.HOME}/local</value></property>
  <property><name>yarn.nodemanager.log-dirs</name><value>${env.HOME}/logs</value></property>
  <property><name>yarn.nodemanager.recovery.enabled</name><value>true</value></property>
  <property><name>yarn.nodemanager.recovery.dir</name><value>${env.HOME}/state</value></property>
  <property><name>yarn.nodemanager.resource.memory-mb</name><value>16384</value></property>
  <property><name>yarn.nodemanager.pmem-check-enabled</name><value>false</value></property>
  <property><name>yarn.nodemanager.vmem-check-enabled</name><value>false</value></property>
  <property><name>yarn.nodemanager.disk-health-checker.enable</name><value>false</value></property>
  <!-- Even so, it would refuse a disk that is 90% full when it starts. -->
  <property>
    <name>yarn.nodemanager.disk-health-checker.max-disk-utilization-per-disk-percentage</name>
    <value>100</value>
  </property>
  <property><name>yarn.nodemanager.sleep-delay-before-sigkill.ms</name><value>5000</value></property>
  <property><name>yarn.nodemanager.aux-services</name><value>mapreduce_shuffle</value></property>
  <property><name>yarn.application.classpath</name><value>@ROOT@/conf</value></property>
  <!-- These count only under Kerberos. -->
  <property><name>yarn.resourcemanager.principal</name><value>yarn/localhost@SIDEFS.TEST</value></property>
  <property><name>yarn.resourcemanager.keytab</name><value>@ROOT@/conf/yarn.keytab</value></property>
  <property><name>yarn.resourcemanager.proxy-user-privileges.enabled</name><value>true</value></property>
  <!-- Were it on HDFS, every submission would bring a token for it. -->
  <property><name>yarn.nodemanager.remote-app-log-dir</name><value>file://@ROOT@/all-logs</value></property>
  <property><name>yarn.nodemanager.principal</name><value>yarn/localhost@SIDEFS.TEST</value></property>
  <property><name>yarn.nodemanager.keytab</name><value>@ROOT@/conf/yarn.keytab</value></property>
</configuration>
