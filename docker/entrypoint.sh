#!/usr/bin/env bash
# The image's entry point. Spark on Kubernetes starts its pods with the word "driver" or
# "executor" and passes the rest in variables. Any other command runs as it is given.
set -euo pipefail

# Spark can't start as a user that has no name, as with `docker run --user` or `runAsUser`.
if ! getent passwd "$UID" >/dev/null && [[ -w /tmp ]]; then
    NSS_WRAPPER_PASSWD=$(mktemp -p /tmp)
    echo "user$UID:x:$UID:$(id -g)::$HOME:/bin/false" >"$NSS_WRAPPER_PASSWD"
    export NSS_WRAPPER_PASSWD NSS_WRAPPER_GROUP=/etc/group
    export LD_PRELOAD="libnss_wrapper.so${LD_PRELOAD:+:$LD_PRELOAD}"
fi

driver() {
    exec "$SPARK_HOME/bin/spark-submit" --deploy-mode client \
        --conf "spark.driver.bindAddress=$SPARK_DRIVER_BIND_ADDRESS" \
        --conf "spark.executorEnv.SPARK_DRIVER_POD_IP=$SPARK_DRIVER_BIND_ADDRESS" "$@"
}

executor() {
    local options=() name
    while name="SPARK_JAVA_OPT_${#options[@]}" && [[ -v $name ]]; do
        options+=("${!name}")
    done
    local classpath="${SPARK_CONF_DIR:-$SPARK_HOME/conf}:$SPARK_HOME/jars/*"
    for name in HADOOP_CONF_DIR SPARK_CLASSPATH SPARK_EXTRA_CLASSPATH; do
        classpath+="${!name:+:${!name}}"
    done
    exec java "${options[@]}" "-Xmx$SPARK_EXECUTOR_MEMORY" -classpath "$classpath" \
        org.apache.spark.scheduler.cluster.k8s.KubernetesExecutorBackend \
        --app-id "$SPARK_APPLICATION_ID" \
        --cores "$SPARK_EXECUTOR_CORES" \
        --driver-url "$SPARK_DRIVER_URL" \
        --executor-id "$SPARK_EXECUTOR_ID" \
        --hostname "$SPARK_EXECUTOR_POD_IP" \
        --podName "$SPARK_EXECUTOR_POD_NAME" \
        --resourceProfileId "$SPARK_RESOURCE_PROFILE_ID"
}

case "${1:-}" in
    driver) driver "${@:2}" ;;
    executor) executor ;;
    *) exec "$@" ;;
esac
