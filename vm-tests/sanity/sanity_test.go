//go:build guest

// Package sanity runs csi-sanity against the real driver and the real agent.
package sanity

import (
	"context"
	"os"
	"os/exec"
	"testing"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"github.com/kubernetes-csi/csi-test/v5/pkg/sanity"
	"github.com/onsi/ginkgo/v2"
	"github.com/onsi/gomega"
	"google.golang.org/grpc"
)

const folder = "/var/lib/kubelet/sanity"

// provision stands in for the provisioner and kubelet, where a test of the node service needs a volume. The driver
// advertises no controller service, because the provisioner talks to Kubernetes directly. All other calls reach the driver.
func provision(ctx context.Context, method string, request, reply any, conn *grpc.ClientConn, invoke grpc.UnaryInvoker, options ...grpc.CallOption) error {
	switch request := request.(type) {
	case *csi.CreateVolumeRequest:
		attributes := map[string]string{"localPath": folder + "/source", "csi.storage.k8s.io/ephemeral": "false"}
		for _, key := range []string{"namespace", "name", "uid"} {
			attributes["csi.storage.k8s.io/pod."+key] = "sanity"
		}
		reply.(*csi.CreateVolumeResponse).Volume = &csi.Volume{VolumeId: request.Name, VolumeContext: attributes}
		return nil
	case *csi.DeleteVolumeRequest:
		return nil
	}
	return invoke(ctx, method, request, reply, conn, options...)
}

func TestTheDriverPassesCSISanity(t *testing.T) {
	if os.Getenv("MOUNTWARDEN_GUEST") != "1" {
		t.Fatal("this test changes the machine's mounts and cgroups; run it with vm-tests/run sanity")
	}
	expect := gomega.NewWithT(t)
	expect.Expect(os.MkdirAll(folder+"/source", 0o755)).To(gomega.Succeed())
	for _, program := range []*exec.Cmd{
		exec.Command("/payload/mountwarden", "serve", "--source-root", folder+"/source"),
		exec.Command("/payload/mountwarden-csi", "--node=guest", "--config=/dev/null", "--plugin-dir="+folder, "--registry-dir="+folder),
	} {
		expect.Expect(program.Start()).To(gomega.Succeed())
	}
	expect.Eventually(folder+"/csi.mountwarden-reg.sock", time.Minute).Should(gomega.BeAnExistingFile())

	config := sanity.NewTestConfig()
	config.Address = "unix://" + folder + "/csi.sock"
	config.DialOptions = append(config.DialOptions, grpc.WithChainUnaryInterceptor(provision))
	config.TargetPath, config.StagingPath = folder+"/target", folder+"/staging"
	defer sanity.GinkgoTest(&config).Finalize()
	gomega.RegisterFailHandler(ginkgo.Fail)
	suite, reporter := ginkgo.GinkgoConfiguration()
	suite.FocusStrings, suite.FailOnEmpty, reporter.NoColor = []string{"Identity Service", "Node Service"}, true, true
	ginkgo.RunSpecs(t, "csi-sanity", suite, reporter)
}
