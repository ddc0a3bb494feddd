# A patch for the machine config of Talos 1.12.2 to 1.13. Talos 1.14 does not need it.
#   talosctl patch machineconfig --nodes NODE --patch @examples/talos/oom.yaml
#
# These versions also kill pods when the whole node shows memory pressure, which one daemon at its own limit can cause.
# This is the trigger of 1.14, which looks only at Talos' own services and the container runtime.
apiVersion: v1alpha1
kind: OOMConfig
triggerExpression: >-
  multiply_qos_vectors(d_qos_memory_full_total, {System: 8.0, Podruntime: 4.0}) > 3000.0 &&
  multiply_qos_vectors(qos_memory_full_avg10, {System: 1.0, Podruntime: 1.0}) > 5.0 &&
  time_since_trigger > duration("5s")
