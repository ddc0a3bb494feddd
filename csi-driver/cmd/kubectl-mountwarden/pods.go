// What the plugin reads of a pod.

package main

import (
	"context"
	"slices"
)

type named struct{ Name string }

type condition struct{ Type, Status string }

type pod struct {
	Metadata struct {
		Namespace, Name, UID, DeletionTimestamp string
	}
	Spec struct {
		NodeName   string
		Containers []named
		Volumes    []struct {
			Name                  string
			PersistentVolumeClaim *struct{ ClaimName string }
			Ephemeral, CSI        *struct{}
		}
		Affinity struct {
			NodeAffinity struct {
				RequiredDuringSchedulingIgnoredDuringExecution struct {
					NodeSelectorTerms []struct {
						MatchFields []struct{ Values []string }
					}
				}
			}
		}
	}
	Status struct{ Conditions []condition }
}

func (k kubectl) pods(ctx context.Context, flags ...string) ([]pod, error) {
	var list struct{ Items []pod }
	err := k.decode(ctx, &list, append([]string{"get", "pods"}, flags...)...)
	return list.Items, err
}

// node also names the node that a DaemonSet's pod is waiting for, so that such a node is not overlooked.
func (p pod) node() string {
	for _, term := range p.Spec.Affinity.NodeAffinity.RequiredDuringSchedulingIgnoredDuringExecution.NodeSelectorTerms {
		if p.Spec.NodeName == "" && len(term.MatchFields) == 1 && len(term.MatchFields[0].Values) == 1 {
			return term.MatchFields[0].Values[0]
		}
	}
	return p.Spec.NodeName
}

func (p pod) isReady() bool {
	return p.Metadata.DeletionTimestamp == "" && slices.Contains(p.Status.Conditions, condition{"Ready", "True"})
}

func (p pod) claims() (names []string) {
	for _, volume := range p.Spec.Volumes {
		if claim := volume.PersistentVolumeClaim; claim != nil {
			names = append(names, claim.ClaimName)
		} else if volume.Ephemeral != nil {
			names = append(names, p.Metadata.Name+"-"+volume.Name)
		}
	}
	return names
}

func (p pod) hasInlineVolume(name string) bool {
	for _, volume := range p.Spec.Volumes {
		if volume.CSI != nil && volume.Name == name {
			return true
		}
	}
	return false
}
