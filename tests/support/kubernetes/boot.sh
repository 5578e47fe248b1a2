#!/bin/bash
# Runs a Kubernetes from the files in the current directory, until the standard input ends.
# Its networks have no link to this machine's. Each stage starts the next in new namespaces.
set -euo pipefail

hierarchies=(cpu cpuacct cpuset memory devices freezer blkio pids systemd)
is_v2() { [[ $CGROUP_VERSION == 2 ]]; }

wait_for() { until "$@" >/dev/null 2>&1; do sleep 0.2; done; }

enter_cgroup() {
    mkdir -p "$1"
    if ! is_v2 && [[ -e $1/cpuset.cpus ]]; then
        cat "$1/../cpuset.cpus" >"$1/cpuset.cpus"
        cat "$1/../cpuset.mems" >"$1/cpuset.mems"
    fi
    echo $BASHPID >"$1/cgroup.procs"
}

# Prints a cgroup of this name for each hierarchy. Under v1 it is below this process's own, whose
# limits so still hold. Under v2 it is beside it, since a cgroup with processes cannot delegate.
cgroups_named() {
    local own
    if is_v2; then
        own=$(sed -n 's/^0:://p' /proc/self/cgroup)
        echo "/sys/fs/cgroup${own%/*}/$1"
        return
    fi
    for hierarchy in "${hierarchies[@]}"; do
        own=$(sed -En "s/^[0-9]+:([^:]*[,=])?$hierarchy(,[^:]*)?://p" /proc/self/cgroup)
        echo "/sys/fs/cgroup/$hierarchy${own%/}/$1"
    done
}

# Makes /sys show this namespace's own network and cgroups, and no others.
mount_own_sys() {
    umount --lazy /sys
    mount -t sysfs -o ro sysfs /sys
    if is_v2; then
        mount -t cgroup2 cgroup2 /sys/fs/cgroup
        mkdir /sys/fs/cgroup/daemons
        for pid in $(</sys/fs/cgroup/cgroup.procs); do
            echo "$pid" 2>/dev/null >/sys/fs/cgroup/daemons/cgroup.procs || true
        done
        sed 's/[^ ]\+/+&/g' /sys/fs/cgroup/cgroup.controllers >/sys/fs/cgroup/cgroup.subtree_control
        return
    fi
    mount -t tmpfs cgroups /sys/fs/cgroup
    for hierarchy in "${hierarchies[@]}"; do
        options=$(sed -En "s/^[0-9]+:(([^:]*[,=])?$hierarchy(,[^:]*)?):.*/\1/p" /proc/self/cgroup)
        mkdir "/sys/fs/cgroup/$hierarchy"
        mount -t cgroup -o "${options/#name=/none,name=}" cgroup "/sys/fs/cgroup/$hierarchy"
    done
}

# The kubelet sets these for the whole machine, and exits if it cannot. It gets files of its own
# that already hold its values. The rest of /proc/sys is read-only, but for this network's part.
shield_kernel_settings() {
    mount --bind /proc/sys /proc/sys
    mount --bind /proc/sys/net /proc/sys/net
    mount -o remount,bind,ro /proc/sys
    [[ ! -w /proc/sys/kernel/panic && ! -w /proc/sys/vm/overcommit_memory ]] || exit 1
    for setting in kernel/panic=10 kernel/panic_on_oops=1 vm/overcommit_memory=1 vm/panic_on_oom=0 \
        kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
        file=$(mktemp --tmpdir=/run)
        echo "${setting#*=}" >"$file"
        mount --bind "$file" "/proc/sys/${setting%=*}"
    done
}

outside() {
    export CGROUP_VERSION=1
    [[ ! -e /sys/fs/cgroup/cgroup.controllers ]] || CGROUP_VERSION=2
    mapfile -t cgroups < <(cgroups_named "stackbisect-tests-$$")
    (
        for cgroup in "${cgroups[@]}"; do enter_cgroup "$cgroup"; done
        # Its ten daemons would else share the time of one process, and starve on a busy machine.
        if is_v2; then weight=(cpu.weight 800); else weight=(cpu.shares 8192); fi
        [[ ! -e ${cgroups[0]}/${weight[0]} ]] || echo "${weight[1]}" >"${cgroups[0]}/${weight[0]}"
        exec unshare --net --mount --pid --uts --ipc --cgroup --fork --kill-child \
            bash "$0" control_plane
    ) || true
    for cgroup in "${cgroups[@]}"; do
        for _ in {1..100}; do
            [[ -d $cgroup ]] || break
            find "$cgroup" -depth -type d -delete 2>/dev/null || sleep 0.1
        done
    done
}

# This is process 1. When it ends, every process, mount and network of the cluster goes with it.
control_plane() {
    read -r own_pid _ </proc/self/stat
    mount -t proc proc /proc
    mount -t tmpfs run /run
    mount_own_sys
    shield_kernel_settings
    hostname control
    ip link set lo up
    ip link add switch type bridge
    ip address add 10.99.0.1/24 dev switch
    ip link set switch up
    for number in $(seq "$NODES"); do
        ip netns add "node$number"
        ip link add "node$number" type veth peer name eth0 netns "node$number"
        ip link set "node$number" master switch up
    done
    echo "$own_pid" >pid.new
    mv pid.new pid
    start_daemons </dev/null &
    read -r _ || true
}

start_daemons() {
    docker-registry serve registry.json &>registry.log &
    etcd --data-dir=/run/etcd &>etcd.log &
    kube-apiserver --etcd-servers=http://127.0.0.1:2379 --advertise-address=10.99.0.1 \
        --tls-cert-file=api.crt --tls-private-key-file=api.key --client-ca-file=ca.crt \
        --authorization-mode=RBAC --service-cluster-ip-range=10.96.0.0/24 \
        --service-account-key-file=api.crt --service-account-signing-key-file=api.key \
        --service-account-issuer=tests --kubelet-preferred-address-types=InternalIP \
        --kubelet-client-certificate=admin.crt --kubelet-client-key=admin.key \
        --enable-priority-and-fairness=false &>api.log &
    wait_for test -e api-is-ready
    controllers=job,ttl-after-finished,garbagecollector,resourcequota,nodelifecycle
    controllers+=,taint-eviction-controller,podgc,persistentvolume-binder
    # It gives up on an API server that is not healthy within seconds, as on a busy machine.
    until kube-controller-manager --kubeconfig=admin.json --leader-elect=false --secure-port=0 \
        --controllers="$controllers,root-ca-cert-publisher" --root-ca-file=ca.crt \
        --flex-volume-plugin-dir=/run/flex; do sleep 1; done &>controllers.log &
    kube-scheduler --kubeconfig=admin.json --leader-elect=false --secure-port=0 &>scheduler.log &
    for number in $(seq "$NODES"); do
        (
            for cgroup in $(cgroups_named "node$number"); do enter_cgroup "$cgroup"; done
            exec nsenter --net="/run/netns/node$number" unshare --mount --uts --ipc --cgroup \
                bash "$0" node "$number"
        ) &>"node$number.log" &
    done
}

node() {
    cd "node$1"
    hostname "node$1"
    mount_own_sys
    mount -t tmpfs run /run
    for directory in lib log; do
        mkdir "$directory"
        mount --bind "$directory" "/var/$directory"
    done
    mount --make-rshared /
    ip link set lo up
    ip address add "10.99.0.1$1/24" dev eth0
    ip link set eth0 up
    for other in $(seq "$NODES"); do
        ((other == $1)) || ip route add "10.244.$other.0/24" via "10.99.0.1$other"
    done
    containerd --config containerd.toml &
    wait_for ctr version
    ctr --namespace k8s.io images import ../image.tar
    exec kubelet --config=kubelet.json --kubeconfig=../admin.json --node-ip="10.99.0.1$1" \
        --housekeeping-interval=1m
}

"${@:-outside}"
