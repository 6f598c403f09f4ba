// Dense ConvgAdam on the multiclass hinge loss as one plain loop: the benchmark's yardstick for
// what one core can do. `state` holds w, m, v and vhat, each classes x width.
#include <math.h>
#include <stddef.h>

void run(const float *features, const int *labels, int samples, int width, int classes, float eta,
         float *state, float *losses) {
  const size_t size = (size_t)classes * width;
  for (int t = 0; t < samples; t++) {
    const float *restrict z = features + (size_t)t * width;
    const int label = labels[t];
    float scores[classes];
    for (int k = 0; k < classes; k++) {
      float score = 0;
      for (int j = 0; j < width; j++) score += state[k * width + j] * z[j];
      scores[k] = score;
    }
    int rival = 0;
    losses[t] = -1;
    for (int k = 0; k < classes; k++) {
      const float margin = k == label ? 0 : 1 + scores[k] - scores[label];
      if (margin > losses[t]) losses[t] = margin, rival = k;
    }
    for (int k = 0; k < classes; k++) {
      const float slope = (k == rival) - (k == label);
      float *restrict w = state + k * width, *restrict m = w + size;
      float *restrict v = m + size, *restrict vhat = v + size;
      for (int j = 0; j < width; j++) {
        const float g = slope * z[j];
        m[j] = 0.8f * m[j] + 0.2f * g;
        v[j] = 0.81f * v[j] + 0.19f * g * g;
        vhat[j] = fmaxf(vhat[j], v[j]);
        w[j] -= eta * m[j] / sqrtf(fmaxf(vhat[j], 1e-37f));
      }
    }
  }
}
