// Dense ConvgAdam as one plain loop: the benchmark's yardstick for what one core can do. `state`
// holds w, m, v and vhat, each classes x width. LOGISTIC and L2 are defined when it is compiled.
#include <math.h>
#include <stddef.h>

static float logistic(const float *scores, int classes, int label, float *slopes) {
  float top = scores[0], total = 0;
  for (int k = 0; k < classes; k++) top = fmaxf(top, scores[k]);
  for (int k = 0; k < classes; k++) total += slopes[k] = expf(scores[k] - top);
  for (int k = 0; k < classes; k++) slopes[k] = slopes[k] / total - (k == label);
  return top + logf(total) - scores[label];
}

static float hinge(const float *scores, int classes, int label, float *slopes) {
  int rival = 0;
  float loss = -1;
  for (int k = 0; k < classes; k++) {
    const float margin = k == label ? 0 : 1 + scores[k] - scores[label];
    if (margin > loss) loss = margin, rival = k;
  }
  for (int k = 0; k < classes; k++) slopes[k] = (k == rival) - (k == label);
  return loss;
}

void run(const float *features, const int *labels, int samples, int width, int classes, float eta,
         float *state, float *losses, int *predictions) {
  const size_t size = (size_t)classes * width;
  for (int t = 0; t < samples; t++) {
    const float *restrict z = features + (size_t)t * width;
    float scores[classes], slopes[classes], squares = 0;
    predictions[t] = 0;
    for (int k = 0; k < classes; k++) {
      const float *restrict w = state + k * width;
      float score = 0;
      for (int j = 0; j < width; j++) score += w[j] * z[j], squares += w[j] * w[j];
      scores[k] = score;
      if (score > scores[predictions[t]]) predictions[t] = k;
    }
    losses[t] = (LOGISTIC ? logistic : hinge)(scores, classes, labels[t], slopes) + L2 / 2 * squares;
    for (int k = 0; k < classes; k++) {
      float *restrict w = state + k * width, *restrict m = w + size;
      float *restrict v = m + size, *restrict vhat = v + size;
      for (int j = 0; j < width; j++) {
        const float g = slopes[k] * z[j] + L2 * w[j];
        m[j] = 0.8f * m[j] + 0.2f * g;
        v[j] = 0.81f * v[j] + 0.19f * g * g;
        vhat[j] = fmaxf(vhat[j], v[j]);
        w[j] -= eta * m[j] / sqrtf(fmaxf(vhat[j], 1e-37f));
      }
    }
  }
}
